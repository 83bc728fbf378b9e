"""The HTTP reward server behind `purm serve`."""
