"""Methods that change a stage's examples or its gradient. Those that change its loss are objectives and terms."""
