"""Running a compiled model: checked steps, and the state of its sequences."""
