"""The passes over the data, and the steps between them, of algorithms on narrow matrices."""
