"""An inference's two forms on the wire, and the converter process that takes over where they are costly."""
