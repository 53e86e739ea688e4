"""--join: every node runs gpucheck, and the others dial node 0 and run shells for it."""
