"""What every pass needs to know about a scan, and the one way to run it in blocks."""
