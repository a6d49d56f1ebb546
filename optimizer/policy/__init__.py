"""When a run takes spot nodes again, and when it adds on-demand ones. No I/O and no clock."""
