"""The tiles that nodes send each other unasked, during a batch."""
