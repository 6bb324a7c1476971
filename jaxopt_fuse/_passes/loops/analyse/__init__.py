"""What depends on what in a loop, and what is around it. Nothing here changes a graph."""
