"""One module per command. Each imports torch only after parsing its flags, so that --help is fast."""
