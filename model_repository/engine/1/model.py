from headrace.triton_models.engine import EngineModel

TritonPythonModel = EngineModel
