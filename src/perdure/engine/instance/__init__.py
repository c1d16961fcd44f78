"""One instance inside a commit: how it is stored, and what events, attempts and operators do to it."""
