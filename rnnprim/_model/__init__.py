"""Whole ONNX models, as functions of the graph engine.

reading.py and saving.py give the plain data of graph.py. support.py names what cannot run,
binding.py ties each node to its function in operators/, and scope.py interprets the result.
"""
