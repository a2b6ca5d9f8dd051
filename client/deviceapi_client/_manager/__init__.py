"""The Manager: one object that runs the whole of an agent."""
