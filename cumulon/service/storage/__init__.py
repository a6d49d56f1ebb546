"""The queue's database and folder."""
