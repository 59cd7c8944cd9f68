package source

import (
	"errors"
	"os"
	"path/filepath"
	"testing"
)

func TestAFileThatIsGoneHasChanged(t *testing.T) {
	path := filepath.Join(t.TempDir(), "notes.txt")
	if err := os.WriteFile(path, []byte("text"), 0o600); err != nil {
		t.Fatal(err)
	}
	files, closer, err := Open(path)
	if err != nil {
		t.Fatal(err)
	}
	defer closer.Close()
	head := make([]byte, 2)
	if err := os.Remove(path); err != nil {
		t.Fatal(err)
	}
	if err := files[0].Fill(head, 0); !errors.Is(err, ErrChanged) {
		t.Errorf("a file that is gone gives %v", err)
	}
}
