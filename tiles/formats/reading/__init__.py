"""What the formats share to read files in large ranges, ahead of need and in bounded memory."""
