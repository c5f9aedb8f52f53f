"""Each op once: validation, launch plans and the portable arithmetic."""
