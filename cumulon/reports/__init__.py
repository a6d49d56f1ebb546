"""What people read: terminal summaries, plots and the HTML report."""
