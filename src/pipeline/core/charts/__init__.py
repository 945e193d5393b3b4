"""Every chart: `kinds` describes one as plain data, and `draw` hands it to Matplotlib.

Matplotlib takes half a second to import, so import `draw` only where a chart is drawn.
"""
