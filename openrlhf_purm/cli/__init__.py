"""One thin module a command. Each imports torch only after it has read its flags."""
