"""Works out what can be given to containers, and writes the CDI specs for it."""
