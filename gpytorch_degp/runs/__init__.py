"""What all searches share: the record of runs, `ask`, the loop around a simulator, and files."""
