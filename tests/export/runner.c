/* runner LIBRARY FUNCTION FILE: calls an exported kernel on the memory in FILE, and exits with its status.
 * FILE starts with int64s: the number of pointers, then 64 arguments, of which the pointers are offsets into it. */
#include <dlfcn.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#define EIGHT(n) a[n], a[n + 1], a[n + 2], a[n + 3], a[n + 4], a[n + 5], a[n + 6], a[n + 7]

int main(int count, char **words) {
    void *library = dlopen(words[1], RTLD_NOW);
    if (!library) return fputs(dlerror(), stderr), 99;
    int file = open(words[3], O_RDWR);
    int64_t *memory = mmap(0, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0), *a = memory + 1;
    for (int n = 0; n < memory[0]; n++) a[n] += (int64_t)memory;
    int32_t (*kernel)() = dlsym(library, words[2]);
    return kernel(EIGHT(0), EIGHT(8), EIGHT(16), EIGHT(24), EIGHT(32), EIGHT(40), EIGHT(48), EIGHT(56));
}
