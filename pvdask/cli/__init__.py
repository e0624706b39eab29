"""The commands. Heavy imports stay inside the command functions, to keep --help quick."""
