"""The host's side of a training loop: logging without waiting, and finding what waits."""
