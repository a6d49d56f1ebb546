"""The time, memory and disk that a layout needs, and the choice of the fastest one."""
