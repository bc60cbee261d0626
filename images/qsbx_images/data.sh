# Runs as root inside the new data image, after base.sh.

ours=/usr/local/lib/qsbx
mkdir -p $ours /etc/ipython
mv /tmp/kernel.js /tmp/modules.js /tmp/bash.js /tmp/e2b_forms.py $ours
for language in javascript typescript bash; do
    mkdir -p /usr/local/share/jupyter/kernels/$language
    cat >/usr/local/share/jupyter/kernels/$language/kernel.json <<EOF
{
  "argv": [
    "node", "--disable-warning=ExperimentalWarning", "$ours/kernel.js", "{connection_file}", "$language"
  ],
  "display_name": "$language",
  "language": "$language"
}
EOF
done
echo "__import__('runpy').run_path('$ours/e2b_forms.py')['install'](get_ipython())" >$ours/e2b_startup.py

# History would be written to a database at every cell, and nobody here reads it.
cat >/etc/ipython/ipython_kernel_config.py <<'EOF'
c.HistoryManager.enabled = False
c.InteractiveShell.colors = "NoColor"
EOF

# Or each sandbox would search for its fonts, at its first chart.
su agent -c 'python3 -c "import matplotlib.font_manager"'
