"""The revisioned store: objects in memory, a history for watchers, and a disk that every write reaches first."""
