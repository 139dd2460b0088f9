"""A finished model at work: it scores lines, finishes words and writes text."""
