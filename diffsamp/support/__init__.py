"""What every layer uses: errors, files, records, seeds, devices and pictures."""
