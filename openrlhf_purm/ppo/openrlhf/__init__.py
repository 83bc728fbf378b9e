"""Every subclass and patch of OpenRLHF. tests/test_openrlhf_assumptions.py checks what each one relies on."""
