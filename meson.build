project(
  'reprise',
  'cpp',
  version: '0.3.0',
  license: 'MIT',
  meson_version: '>=1.4',
  default_options: ['cpp_std=c++20', 'warning_level=3'],
)

python = find_program(get_option('python'))
probe_script = files('tools/probe.py')

probe_args = ['--format=table', '--libtorch=' + get_option('libtorch')]
if not get_option('cuda').auto()
  probe_args += get_option('cuda').enabled() ? '--cuda=enabled' : '--cuda=disabled'
endif
foreach path : get_option('toolkits')
  probe_args += '--cuda-path=' + path
endforeach
probe = run_command(python, probe_script, probe_args, check: false)
if probe.returncode() != 0
  error(probe.stderr().strip())
endif

found = {}
findings = {}
foreach line : probe.stdout().splitlines()
  key = line.split('\t')[0]
  values = line == key ? [] : line.replace(key + '\t', '').split('\t')
  found += {key: values}
  findings += {key: ' '.join(values)}
endforeach

cpp = meson.get_compiler('cpp')
is_recent_clang = cpp.get_id() == 'clang' and cpp.version().version_compare('>=18')
libtorch_dep = declare_dependency(
  compile_args: found['compile_args'] + (is_recent_clang ? found['clang_args'] : []),
  link_args: found['link_args'],
  version: findings['version'],
  variables: findings,
)
header_only_dep = declare_dependency(
  include_directories: include_directories('include'),
  dependencies: libtorch_dep,
)
separate_arg = '-DREPRISE_SEPARATE_COMPILATION'
exported_args = get_option('separate_compilation').enabled() ? [separate_arg] : []
reprise_dep = declare_dependency(
  compile_args: exported_args,
  dependencies: header_only_dep,
  version: meson.project_version(),
  variables: findings,
)
meson.override_dependency('libtorch', libtorch_dep)
meson.override_dependency('reprise', reprise_dep)

has_cuda = findings['has_cuda'] == 'true'
summary(
  {
    'Version': findings['version'],
    'Folder': findings['root'],
    'Found by': findings['found_by'],
    'Flavour': (findings['flavour'] + ' ' + findings['cuda_version']).strip(),
    'Libraries': findings['libraries'],
    'C++11 ABI': findings['cxx11_abi'] == 'true',
    'CUDA graphs': has_cuda ? true : [false, findings['no_cuda_reason']],
    'NCCL': findings['nccl'] == 'true',
    'Gloo headers (optional)': findings['gloo'] == 'true',
    'Architectures': findings['architectures'],
  },
  section: 'libtorch',
  bool_yn: true,
)

if meson.is_subproject()
  subdir_done()
endif

install_subdir('include/reprise', install_dir: get_option('includedir'))

# pkgconf does not quote the spaces in -isystem and -Wl, arguments, so those are spelled otherwise.
pc_cflags = exported_args
foreach arg : found['compile_args']
  pc_cflags += arg.contains(' ') ? arg.replace('-isystem', '-I') : arg
endforeach
pc_libs = []
foreach arg : found['link_args']
  if arg.contains(' ')
    arg = arg.replace(' ', '\\ ').replace('-Wl,-rpath,', '-Wl,-rpath=')
    arg = arg.replace('-Wl,', ',').replace(',', ' --for-linker=').strip()
  endif
  pc_libs += arg
endforeach
import('pkgconfig').generate(
  name: 'reprise',
  description: 'CUDA graphs for libtorch',
  extra_cflags: pc_cflags,
  libraries: pc_libs,
  variables: findings['clang_args'] == '' ? {} : {'clang_args': findings['clang_args']},
)
subdir('tools/cmake')

# Takes a folder and a pattern, and prints the paths in that folder that match.
glob = [
  python,
  '-c', 'import glob, os, sys; os.chdir(sys.argv[1]); print(*sorted(glob.glob(sys.argv[2])))',
]
subdir('tools')
subdir('examples')
subdir('tools/benchmark/programs')
subdir('tests')
