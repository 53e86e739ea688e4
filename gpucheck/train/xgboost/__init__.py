"""`mode: xgboost`: fixed sites grow one forest together with XGBoost."""
