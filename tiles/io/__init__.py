"""Files and folders on a disk or at a URL, whatever they hold."""
