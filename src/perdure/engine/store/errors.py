"""The ways in which a store fails, by what can be done about them."""

from perdure.errors import ConflictError, StoreError, TransitionError


class DatabaseError(StoreError):
    """A fault of the database itself, and so of a whole commit and not of one instance in it."""


class UnavailableError(DatabaseError):
    """The database is locked or out of reach for now, and nothing was written."""


class UnusableError(DatabaseError):
    """The database refuses the connection, whatever is asked of it."""


class UnknownOutcomeError(DatabaseError):
    """A write may or may not have been committed."""


class LockedError(UnavailableError):
    """Another transaction holds one instance, and nothing was written to it. The other instances are not affected."""


class CallerConflictError(DatabaseError, ConflictError):
    """Another transaction got in the way of the caller's, which has to be run again."""


class ConnectionLostError(TransitionError):
    """A guard or assignment has lost a connection of its own, so the same transition may succeed later."""
