"""The tables that say when a fault or a warning begins and ends. A new check is one more row here."""
