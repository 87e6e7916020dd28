name: uroce
description: Gives the later steps of a job a software RDMA device, with no hardware or kernel module.

inputs:
  options:
    description: Options of `uroce env`, such as `--adapter portable --check=strict`. Quote them as in a shell.
    default: ""
  environment:
    description: Whether every later step has the device. If not, the steps use `uroce run` or `uroce lab`.
    default: "true"
  lab:
    description: Whether to lift Ubuntu's restriction on user namespaces, which `uroce lab` needs. It uses sudo.
    default: "false"

runs:
  using: composite
  steps:
    - name: Install the libraries, and name the build
      id: source
      shell: bash
      run: |
        cd "$GITHUB_ACTION_PATH"
        scripts/install-packages build
        sum=$(find /etc/os-release CMakeLists.txt packaging src ! -type d -print0 | sort -z | xargs -0 sha256sum | sha256sum)
        echo "key=uroce-$(uname -m)-${sum%% *}" >>"$GITHUB_OUTPUT"

    - name: Restore uroce
      id: cache
      uses: actions/cache@v4
      with:
        path: ~/.cache/uroce-action
        key: ${{ steps.source.outputs.key }}

    - name: Build uroce
      if: steps.cache.outputs.cache-hit != 'true'
      shell: bash
      run: make -C "$GITHUB_ACTION_PATH" install BUILD="$RUNNER_TEMP/uroce-build" PREFIX="$HOME/.cache/uroce-action"

    - name: Allow user namespaces
      if: inputs.lab == 'true'
      shell: bash
      run: sudo sysctl --ignore kernel.apparmor_restrict_unprivileged_userns=0

    - name: Put uroce on the PATH
      shell: bash
      run: echo "$HOME/.cache/uroce-action/bin" >>"$GITHUB_PATH"

    - name: Set the environment
      if: inputs.environment == 'true'
      shell: bash
      env:
        OPTIONS: ${{ inputs.options }}
      run: xargs uroce env --github <<<"$OPTIONS" >>"$GITHUB_ENV"
