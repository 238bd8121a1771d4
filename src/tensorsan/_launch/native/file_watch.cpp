// Preloaded into a run that `compare` records: lists the files that C code opens to write, which Python cannot see.
// An entry is the position from which the file is written, a space, the path and a zero byte.

#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>

namespace {

char list_path[PATH_MAX];

// The program may change its environment later, and from another thread.
__attribute__((constructor)) void find_list() {
  if (const char* path = getenv("_TENSORSAN_OPENED_FILES")) snprintf(list_path, sizeof list_path, "%s", path);
}

void list(int descriptor) {
  struct stat status;
  if (fstat(descriptor, &status) || !S_ISREG(status.st_mode)) return;
  char link[32], entry[PATH_MAX + 32];
  snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
  const long long start = fcntl(descriptor, F_GETFL) & O_APPEND ? status.st_size : 0;
  const int used = snprintf(entry, sizeof entry, "%lld ", start);
  const ssize_t length = readlink(link, entry + used, PATH_MAX);
  if (length <= 0) return;
  entry[used + length] = 0;
  const long file = syscall(SYS_openat, AT_FDCWD, list_path, O_WRONLY | O_APPEND | O_CLOEXEC);
  if (file < 0) return;
  syscall(SYS_write, file, entry, used + length + 1);
  syscall(SYS_close, file);
}

int opened(int descriptor) {
  const int error = errno;
  if (descriptor >= 0 && (fcntl(descriptor, F_GETFL) & O_ACCMODE) != O_RDONLY) list(descriptor);
  errno = error;
  return descriptor;
}

FILE* opened(FILE* file) {
  if (file) opened(fileno(file));
  return file;
}

int moved(int result, int folder, const char* path) {
  if (result) return result;
  const int error = errno;
  if (const long file = syscall(SYS_openat, folder, path, O_PATH | O_CLOEXEC); file >= 0) {
    list(static_cast<int>(file));
    syscall(SYS_close, file);
  }
  errno = error;
  return result;
}

mode_t mode_in(int flags, va_list rest) {
  return flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(rest, mode_t) : 0;
}

}  // namespace

// The symbol is named apart from the function, since libc's headers declare these names in several ways.
#define HOOK(result, name, ...)                                                                   \
  extern "C" __attribute__((visibility("default"))) result hook_##name(__VA_ARGS__) asm(#name); \
  static decltype(&hook_##name) next_##name() {                                                   \
    static void* found;                                                                           \
    if (!found) found = dlsym(RTLD_NEXT, #name);                                                  \
    return reinterpret_cast<decltype(&hook_##name)>(found);                                       \
  }                                                                                               \
  result hook_##name(__VA_ARGS__)

#define OPEN_WITH_MODE(name, ...)           \
  va_list rest;                             \
  va_start(rest, flags);                    \
  const mode_t mode = mode_in(flags, rest); \
  va_end(rest);                             \
  return opened(next_##name()(__VA_ARGS__, flags, mode))

HOOK(int, open, const char* path, int flags, ...) { OPEN_WITH_MODE(open, path); }
HOOK(int, open64, const char* path, int flags, ...) { OPEN_WITH_MODE(open64, path); }
HOOK(int, openat, int folder, const char* path, int flags, ...) { OPEN_WITH_MODE(openat, folder, path); }
HOOK(int, openat64, int folder, const char* path, int flags, ...) { OPEN_WITH_MODE(openat64, folder, path); }
HOOK(int, creat, const char* path, mode_t mode) { return opened(next_creat()(path, mode)); }
HOOK(int, creat64, const char* path, mode_t mode) { return opened(next_creat64()(path, mode)); }
HOOK(FILE*, fopen, const char* path, const char* mode) { return opened(next_fopen()(path, mode)); }
HOOK(FILE*, fopen64, const char* path, const char* mode) { return opened(next_fopen64()(path, mode)); }
HOOK(int, rename, const char* old, const char* path) { return moved(next_rename()(old, path), AT_FDCWD, path); }
HOOK(int, renameat, int old_folder, const char* old, int folder, const char* path) {
  return moved(next_renameat()(old_folder, old, folder, path), folder, path);
}
