defaults: [jsonl]

mlflow:  # into MLFLOW_TRACKING_URI, or else mlflow.db beside the run's folder
  experiment: koja
