"""Everything between logits and results, written once for all back ends, in NumPy. Start at scheduler.py."""
