"""Distil a teacher into a faster pose network: a small one on a GPU, or the teacher's own pruned copy on a CPU."""
