"""Checks of measured points, joint angles and options against what a body can be and do."""
