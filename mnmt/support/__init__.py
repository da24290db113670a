"""What every part needs: errors, settings, files that appear whole, the terminal, devices and processes."""
