"""Load a checkpoint with a fork's own code in a child process. Used only with --trust-repo."""
