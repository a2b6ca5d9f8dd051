"""What `device-labels` and `device-mps-daemon` share: flags, signal handling and GPU discovery."""
