# Runs as root inside the new data image, after base.sh.

kernel=/usr/local/share/jupyter/kernels/javascript
mkdir -p $kernel /etc/ipython
mv /tmp/kernel.js $kernel
cat >$kernel/kernel.json <<'EOF'
{
  "argv": ["node", "{resource_dir}/kernel.js", "{connection_file}"],
  "display_name": "JavaScript",
  "language": "javascript"
}
EOF

# History would be written to a database at every cell, and nobody here reads it.
cat >/etc/ipython/ipython_kernel_config.py <<'EOF'
c.HistoryManager.enabled = False
c.InteractiveShell.colors = "NoColor"
EOF

# Or each sandbox would search for its fonts, at its first chart.
su agent -c 'python3 -c "import matplotlib.font_manager"'
