"""The expression graph that the language builds and the compiler reads."""
