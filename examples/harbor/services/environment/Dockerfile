FROM task-base
