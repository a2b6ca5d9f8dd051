"""What the small programs beside the server share: their flags and signals, and a look at the GPUs."""
