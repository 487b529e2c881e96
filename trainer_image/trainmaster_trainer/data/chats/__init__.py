"""Rows -> conversations -> the template's text, turn by turn -> tokens."""
