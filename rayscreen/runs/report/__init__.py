"""report.html: one offline page, built from a run folder alone."""
