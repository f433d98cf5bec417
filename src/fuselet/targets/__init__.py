"""One package a target. Each offers `plan` (in `planning`) and a `Machine` (in `loading`)."""
