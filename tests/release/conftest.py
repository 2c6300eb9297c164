# The stored starter has a test file of its own, which is data here.
collect_ignore = ["stored"]
