"""Products by weights that stay on the chip, in the registers of a team of blocks."""
