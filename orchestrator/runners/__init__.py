"""The two kinds of trial, behind one interface. Nothing outside this package asks which kind a trial is."""
